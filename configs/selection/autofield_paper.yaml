# The published schedule. It counts steps, and needs about 20,000 of them to harden the gates.
defaults: [autofield]
learning_rate: 0.0001
every: 10
warm_up: 0
cooling: 0.00005
min_temperature: 0.01
noise_per_row: false
