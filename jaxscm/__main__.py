from jaxscm.cli import run

run()
