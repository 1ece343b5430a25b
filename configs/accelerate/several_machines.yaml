# On each machine, with its own rank and the first machine's address:
# accelerate launch --config_file configs/accelerate/several_machines.yaml --machine_rank 0 --main_process_ip HOST train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # Over all machines.
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # Left to surestep's own option.
