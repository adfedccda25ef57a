name: gan_table
root: null # A CSV file.
ignore_columns: []
decimal: auto
