"""From the token store to pre-training batches. In the order that text passes through them:

parts        cuts the store into parts, holds some out, and reads parts as documents
order        says which parts are read next
examples     cuts documents into excerpts, each the text of one example
packing      places excerpts in rows, and copies their tokens there with the special ones
masking      chooses the positions to predict, and hides them
recipe       says what a row holds, and applies the three modules above accordingly
pipeline     puts it all together, and gives each host its rows of each step's batch
"""
