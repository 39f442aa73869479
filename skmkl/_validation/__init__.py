"""Which rows are held out together, and the scores that they get when they are.

draws.py       which rows are independent draws, and which are copies or near copies
held_out.py    held-out scores at any C, by leave-one-out or by folds
error.py       the estimate of a fitted classifier's error rate
"""
