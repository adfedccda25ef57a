# A Slurm job array. Needs the extra `slurm`.
defaults:
  - submitit_slurm

submitit_folder: ${hydra.sweep.dir}/logs/%j
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
timeout_min: 240
# A job is signalled this long before its time is up. It saves, is requeued and resumes.
signal_delay_s: 120
max_num_timeout: 50
additional_parameters:
  requeue: true
