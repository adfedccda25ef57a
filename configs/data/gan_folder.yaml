name: gan_folder
root: null # A folder or a zip of images, in class folders or not.
size: 32
channels: 3
