name: gan_cifar10
root: null # $MAML_DATA where that is set, else the cache folder.
size: 32
