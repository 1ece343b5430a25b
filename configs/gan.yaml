task: examples/gan.py:task
batch_size: 256
max_steps: 4000

optimizer: adam
optimizer_args: {betas: [0.5, 0.999]}
lr: 1e-3
lr_scheduler: linear
weight_decay: 0
max_grad_norm: 0
enable_ema: true
ema_decay: 0.99
schedules:
  model.blur: {0: 0.5, 2000: 0}

eval_step: 1000
save_step: 1000
log_step: 200
work_dir: runs/gan
