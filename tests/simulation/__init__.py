"""The production engine, scheduler, recovery and journal, on a simulated clock, store and stages."""
