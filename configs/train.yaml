# Types and ranges are in maml/app/schema.py. A later entry of this list beats an earlier one.
defaults:
  - _self_
  - data: ???
  - model: ???
  - inner_loop: ???
  - algorithm: maml
  - optimizer: adam
  - trainer: ???
  - task: glyphs
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: custom
seed: 0
device: auto
deterministic: false
precision: fp32
trainer:
  tasks_per_batch: null
  memory_budget: null
  profile: false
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

      Meta-train a model, then test its best weights.

        maml train                                 generated glyphs; needs no download
        maml train task=omniglot                   5-way 1-shot Omniglot
        maml train task=sinusoid data.shots=5      few-shot regression
        maml train -m algorithm=maml,fomaml seed=0,1,2

      Groups and their choices:

      $APP_CONFIG_GROUPS
      Keys and their values:

      $CONFIG
      --hydra-help lists Hydra's own options.
