# The network of the AutoField paper.
defaults: [mlp]
hidden: [16, 8]
dropout: 0.2
input_dropout: false
