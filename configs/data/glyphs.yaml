name: glyphs
root: null # Not read: the data is generated.
ways: 5
shots: 1
queries: 1
