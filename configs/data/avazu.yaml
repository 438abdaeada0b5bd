# Avazu's click-through logs: train.csv or train.gz.
defaults: [any]
pattern: "train*|*"
label: click
fields:
  id: {kind: ignore, optional: true}
  hour: {kind: time, format: "%y%m%d%H"}
  C1: {kind: categorical}
  banner_pos: {kind: categorical}
  device_type: {kind: categorical}
  device_conn_type: {kind: categorical}
  C14: {kind: categorical}
  C15: {kind: categorical}
  C16: {kind: categorical}
  C17: {kind: categorical}
  C18: {kind: categorical}
  C19: {kind: categorical}
  C20: {kind: categorical}
  C21: {kind: categorical}
