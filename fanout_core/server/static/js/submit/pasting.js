// Making sense of cells that are pasted from a spreadsheet into a table of controls.

// Words that people use for one thing. The first two sets are headings, and the others are choices.
const ALIKE = [
  "name,field,field name,column,column name,variable",
  "description,question,prompt,hint,definition",
  "type,kind,data type,field type",
  "choices,options,values,allowed values",
  "text,string,str,free text",
  "number,integer,int,float,decimal,numeric,double,real",
  "yes no,yes or no,y n,boolean,bool,true false",
  "choice,enum,category,categorical,select,one of",
  "list,array",
  "yes,true,y",
  "no,false,n",
].map((words) => words.split(","));
// Above one column, "name" is more likely a row.
const LONE_HEADINGS = ["field", "fields", "field name", "column", "columns", "column name"];
const CELL = /(?:"((?:[^"]|"")*)"(?=\t|\n|$)|([^\t\n]*))(\t|\n|$)/gy;

const folded = (text) =>
  text
    .toLowerCase()
    .replace(/[\s_/:-]+/g, " ")
    .trim();

/** The place of the word that `text` is or, failing that, means; -1 if there is none. */
export function meant(text, words) {
  const [wanted, plain] = [folded(text), words.map(folded)];
  const others = ALIKE.find((set) => set.includes(wanted)) ?? [];
  const places = [words.indexOf(text), plain.indexOf(wanted), plain.findIndex((word) => others.includes(word))];
  return places.find((place) => place >= 0) ?? -1;
}

/** `rows` have their texts by the names of `columns`. `headed` says that the first line was taken for headings. */
export function pastedRows(text, columns) {
  const lines = linesOf(text);
  const [names, titles] = ["name", "title"].map((part) => columns.map((column) => column[part]));
  const named = lines[0].map((cell) => columns[meant(cell, titles)] ?? columns[meant(cell, names)]);
  const lone = lines[0].length === 1 && LONE_HEADINGS.includes(folded(lines[0][0]));
  const headed = lone || new Set(named.filter(Boolean)).size > 1;
  const body = lines.slice(Number(headed));
  const width = Math.max(...lines.map((cells) => cells.length));
  const pasted = Array.from({ length: width }, (_, at) => body.map((cells) => cells[at] ?? "").filter(Boolean));

  // A column goes by its heading, or else to a menu whose choices it mostly holds, or else to the next one that is free.
  const free = new Set(columns);
  const take = (column) => (free.delete(column) ? column : null);
  const holds = (cells, choices) => 2 * cells.filter((cell) => meant(cell, choices.map(String)) >= 0).length;
  const menuFor = (cells) =>
    [...free].find((each) => each.enum && cells.length && holds(cells, each.enum) >= cells.length);
  const places = pasted.map((cells, at) => take(headed ? named[at] : at > 0 && menuFor(cells)));
  places.forEach((column, at) => {
    if (column || (headed && at > 0)) return;
    const after = columns.indexOf(places[at - 1]);
    const next = [...free].find((each) => columns.indexOf(each) > after && !each.enum && each.type !== "array");
    const hasChoices = pasted[at].length < body.length && after >= 0 && columns[after].enum;
    places[at] = take(free.has(columns[at]) ? columns[at] : (next ?? [...free].at(hasChoices ? -1 : 0)));
  });

  const row = (cells) =>
    Object.fromEntries(places.flatMap((each, at) => (each && cells[at] ? [[each.name, cells[at]]] : [])));
  const leftOut = pasted.flatMap((cells, at) => (!places[at] && cells.length ? lines[0][at] || cells[0] : []));
  return { rows: body.map(row), headed, leftOut };
}

function linesOf(text) {
  const lines = [[]];
  for (const [, quoted, bare, end] of text.replace(/\r\n?/g, "\n").matchAll(CELL)) {
    lines.at(-1).push((quoted?.replaceAll('""', '"') ?? bare).trim());
    if (end === "\n") lines.push([]);
    if (!end) break;
  }
  return lines.filter((cells) => cells.some(Boolean));
}
