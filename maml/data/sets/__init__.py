"""The data sets that are built in, one module each. `sinusoid` is the simplest."""
