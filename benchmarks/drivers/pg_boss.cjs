// pg-boss, settling item by item. Speaks the protocol of protocol.py and keeps its parent in ledger.sql.
const { EventEmitter, once } = require('node:events')
const { readFileSync } = require('node:fs')
const { join } = require('node:path')
const { createInterface } = require('node:readline')
const { Client, Pool } = require('pg')
const PgBoss = require('pg-boss')

const READY = 'bench-ready'
const SUBMITTERS = 8
// Half a second is the shortest poll that pg-boss allows.
const WORK = { batchSize: 1000, pollingIntervalSeconds: 0.5 }
// More connections only queue on the parent's row.
const WORKER_POOL = 4

const connectionString = JSON.parse(process.env.BENCH_OPTIONS).url
const role = process.argv[2]
const pool = new Pool({ connectionString, max: role === 'worker' ? WORKER_POOL : SUBMITTERS })
const boss = new PgBoss({ connectionString, schedule: false })
boss.on('error', console.error)

// Naming a statement makes node-postgres prepare it.
async function column (text, ...values) {
  const { rows } = await pool.query({ name: text.slice(0, 63), text, values, rowMode: 'array' })
  return rows.map(row => row[0])
}

async function setup () {
  await pool.query(readFileSync(join(__dirname, 'ledger.sql'), 'utf8'))
  await boss.createQueue('children')
  process.exit()
}

async function runItem ({ data: { parent, n } }) {
  const [won] = await column('SELECT claim_item($1, $2)', parent, n)
  if (won) await column('SELECT settle_item($1, $2, $3)', parent, n, { n })
}

async function worker () {
  await boss.work('children', WORK, jobs => Promise.all(jobs.map(runItem)))
  console.log(READY)
}

async function submit (items) {
  const [parent] = await column('SELECT open_parent($1)', items)
  await boss.insert(Array.from({ length: items }, (_, n) => ({ name: 'children', data: { parent, n } })))
  return parent
}

async function submitAll (count, items) {
  const tasks = []
  await Promise.all(Array.from({ length: SUBMITTERS }, async () => {
    while (count-- > 0) tasks.push(await submit(items))
  }))
  return tasks
}

async function outcome (task) {
  const [closes] = await column('SELECT closes FROM parents WHERE id = $1', task)
  return { closes, results: await column("SELECT result FROM items WHERE parent = $1 AND state = 'succeeded'", task) }
}

async function client () {
  const closed = new Set()
  const news = new EventEmitter()
  const listener = new Client({ connectionString })
  listener.on('notification', ({ payload }) => news.emit('close', closed.add(Number(payload))))
  await listener.connect()
  await listener.query('LISTEN closed')
  console.log(READY)

  let tasks = []
  for await (const line of createInterface({ input: process.stdin })) {
    const request = JSON.parse(line)
    if (request === 'outcomes') {
      console.log(JSON.stringify(await Promise.all(tasks.map(outcome))))
      continue
    }
    if (request.seconds) throw new Error('this driver runs instant items only')
    const started = Date.now() / 1000
    const clock = performance.now()
    tasks = await submitAll(request.tasks, request.items)
    for (const task of tasks) {
      while (!closed.has(task)) await once(news, 'close')
    }
    console.log(JSON.stringify({ started, elapsed: (performance.now() - clock) / 1000 }))
  }
}

boss.start().then({ setup, worker, client }[role])
