name: mlp
hidden: [40, 40]
state_dict: null
