"""The files of the `reading` suite, and the programs that Fanout is compared with."""
