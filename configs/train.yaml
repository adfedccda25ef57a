# Types and ranges are in maml/app/config/schema/. A later entry of this list beats an earlier one.
defaults:
  - _self_
  - data: ???
  - optimizer: adam
  - algorithm: maml
  - inner_loop: ???
  - trainer: ???
  - model: ???
  # What one algorithm needs on one kind of data. By default these choices pick it.
  - optional tuning: ${algorithm}_${inner_loop}
  - optional tuning@optimizer: ${algorithm}_${inner_loop}_${optimizer}
  # A user's own algorithm once more, so that its values beat those of inner_loop.
  - optional own_algorithm: ${algorithm}
  - task: glyphs
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: custom
seed: 0
device: auto
deterministic: false
precision: fp32
accept_changed_data: false
# The user's own parts. A _target_ of null counts as absent, and is here so that it can be set without a +.
algorithm:
  _target_: null
data:
  _target_: null
loss:
  _target_: null
metrics: null
callbacks: null
trainer:
  compile: auto
  profile: false
  curvature_every: 0
  skip_limit: 10
  process_timeout: 600
optimizer:
  schedule: constant
  warmup_steps: 0
  final_lr: 0.0
  clip_norm: null
  clip_value: null
policy:
  route: auto
  pins: []
  plan: null

hydra:
  # The microseconds keep apart runs that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_${hydra.runtime.choices.task}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
    subdir: ${hydra.job.num}
  output_subdir: null
  help:
    template: |
      Usage: maml train [-m] [GROUP=CHOICE ...] [KEY=VALUE ...]

      Meta-train a model or train a GAN, then test its best weights.

        maml train                                 generated glyphs; needs no download
        maml train task=omniglot                   5-way 1-shot Omniglot
        maml train task=sinusoid data.shots=5      few-shot regression
        maml train task=folder data.root=DIR       your own images, a folder per class
        maml train task=table data.root=FILE.csv data.task_column=NAME data.target_column=NAME
        maml train task=gan_toy                    WGAN-GP on 8 Gaussians; needs no download
        maml train task=gan_folder data.root=DIR   WGAN-GP on your own images
        maml train task=gan_table data.root=FILE.csv
        maml train experiment=maml_sinusoid        a paper's whole protocol

      Go on with a run, or make it longer:

        maml train resume=RUN [trainer.steps=N]
        maml train resume=auto hydra.run.dir=DIR   start in DIR, or go on with what it holds

      Sweep, and end with a table of means over seeds:

        maml train -m algorithm=maml,fomaml seed=0,1,2
        maml train -m seed=0,1,2 hydra/launcher=parallel          side by side; or =slurm
        maml train -m seed=0,1,2 hydra.sweep.dir=DIR resume=auto  go on with a sweep

      --config-dir DIR adds your own files, such as DIR/task/NAME.yaml, to the groups.

      Groups and their choices:

      $APP_CONFIG_GROUPS
      Keys and their values:

      $CONFIG
      --hydra-help lists Hydra's own options.
