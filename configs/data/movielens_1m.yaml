# MovieLens 1M: the folder that holds ratings.dat, users.dat and movies.dat.
defaults: [any]
pattern: "ratings.dat|*"
label: Rating
threshold: 3
text: {columns: [UserID, MovieID, Rating, Timestamp], delimiter: "::"}
joins:
  - file: users.dat
    key: UserID
    text: {columns: [UserID, Gender, Age, Occupation, Zip-code], delimiter: "::"}
  - file: movies.dat
    key: MovieID
    text: {columns: [MovieID, Title, Genres], delimiter: "::", encoding: latin-1}
fields:
  Title: {kind: ignore}
  Genres: {kind: multi, delimiter: "|"}
  Age: {kind: categorical}
  Occupation: {kind: categorical}
