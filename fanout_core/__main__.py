from fanout_core.cli import main

main()
