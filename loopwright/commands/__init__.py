"""One module per command. `loopwright.cli.COMMANDS` lists them."""
