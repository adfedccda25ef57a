# Jobs side by side on this machine. Needs the extra `joblib`.
defaults:
  - joblib

n_jobs: 2
# Otherwise a few quick jobs make joblib hand long ones to one worker in bundles.
batch_size: "1"
