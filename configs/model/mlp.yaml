name: mlp
hidden: [40, 40]
