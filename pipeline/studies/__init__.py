"""The experiments of the two papers, each a function from a lab to its findings."""
