from ampc.cli import script

script()
