"""From the token store to pre-training batches. In the order that text passes through them:

parts        cuts the store into parts, holds some out, and reads parts as documents
windows      groups parts into windows, and counts the rows that each gives
order        says which rows of which windows each step has
examples     cuts documents into excerpts, each the text of one example
packing      places excerpts in rows, and copies their tokens there with the special ones
recipe       says what a row holds, and applies the two modules above to make one
masking      chooses the positions to predict, and hides them
pipeline     puts it all together, and gives each host its rows of each step's batch
"""
