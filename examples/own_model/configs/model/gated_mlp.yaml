defaults: [own]
target: gated_mlp.GatedMLP
options:
  hidden: 64
