"""Which optimizer reaches a loss soonest: python -m benchmarks.race --help"""
