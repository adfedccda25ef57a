name: gan_fashion_mnist
root: null # $MAML_DATA where that is set, else the cache folder.
size: 28
