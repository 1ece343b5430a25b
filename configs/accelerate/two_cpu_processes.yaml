# accelerate launch --config_file configs/accelerate/two_cpu_processes.yaml train.py ...
# For a machine without a GPU. MULTI_GPU is right here: without MPI, MULTI_CPU silently starts one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
