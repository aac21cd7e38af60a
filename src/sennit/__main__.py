from sennit.cli.main import main

main(prog_name="sennit")
