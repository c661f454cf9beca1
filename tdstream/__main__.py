from tdstream.cli.main import main

main(prog_name="tdstream")
