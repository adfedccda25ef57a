name: maml
first_order: false
