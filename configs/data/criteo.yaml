# Criteo's display advertising logs: train.txt, test.txt or the day_* files.
defaults: [any]
pattern: "train*|*"
label: label
text:
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
fields:
  Id: {kind: ignore, optional: true}
  I1: {kind: numeric}
  I2: {kind: numeric}
  I3: {kind: numeric}
  I4: {kind: numeric}
  I5: {kind: numeric}
  I6: {kind: numeric}
  I7: {kind: numeric}
  I8: {kind: numeric}
  I9: {kind: numeric}
  I10: {kind: numeric}
  I11: {kind: numeric}
  I12: {kind: numeric}
  I13: {kind: numeric}
  C1: {kind: categorical}
  C2: {kind: categorical}
  C3: {kind: categorical}
  C4: {kind: categorical}
  C5: {kind: categorical}
  C6: {kind: categorical}
  C7: {kind: categorical}
  C8: {kind: categorical}
  C9: {kind: categorical}
  C10: {kind: categorical}
  C11: {kind: categorical}
  C12: {kind: categorical}
  C13: {kind: categorical}
  C14: {kind: categorical}
  C15: {kind: categorical}
  C16: {kind: categorical}
  C17: {kind: categorical}
  C18: {kind: categorical}
  C19: {kind: categorical}
  C20: {kind: categorical}
  C21: {kind: categorical}
  C22: {kind: categorical}
  C23: {kind: categorical}
  C24: {kind: categorical}
  C25: {kind: categorical}
  C26: {kind: categorical}
