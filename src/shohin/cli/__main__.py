from shohin.cli import main

main(prog_name="shohin")
