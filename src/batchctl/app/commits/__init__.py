"""The commit loop, through which every change goes. Read the modules in this order:

loop            the cycle: wait for inputs, decide, commit, act, answer
state_machine   applies requests and reports to `core`'s state, and asks it for a decision
commit_thread   runs the transaction off the event loop
effects         hands what was committed to the engine
watchers        wakes the calls that wait for what was committed
"""
