# accelerate launch --config_file configs/accelerate/several_gpus.yaml --num_processes 4 train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: all
mixed_precision: "no"  # Left to surestep's own option.
