name: fomaml
first_order: true
