name: table
root: null # A CSV file.
task_column: ???
target_column: ???
ignore_columns: []
decimal: auto
ways: 1
shots: 5
queries: 5
train_shots: null
min_shots: null
min_examples: 0
