task: examples/vae.py:task
batch_size: 50
num_epoch: 100
lr: 3e-3
lr_scheduler: cosine
max_grad_norm: 0

loss_weights: {reconstruction_loss: 1}
schedules:
  loss_weights.kl_loss: {by: epoch, points: {0: 0, 30: 0.2}}

monitor: squared_error
best_after_step: 900  # Until the KL weight has risen, figures do not compare.
eval_epoch: 10
save_epoch: 50
log_step: 150
work_dir: runs/vae
