# Amazon's 2014 reviews: a ratings_*.csv or a reviews_*.json file.
defaults: [any]
label: overall
threshold: 3
time: unixReviewTime
text:
  columns: [reviewerID, asin, overall, unixReviewTime]
fields:
  reviewerID: {kind: categorical}
  asin: {kind: categorical}
  # Copies of other columns, or written along with the rating.
  reviewTime: {kind: ignore, optional: true}
  reviewerName: {kind: ignore, optional: true}
  reviewText: {kind: ignore, optional: true}
  summary: {kind: ignore, optional: true}
  helpful: {kind: ignore, optional: true}
