from dask_operator.cli import main

main(prog_name="dask-autoscaler")
