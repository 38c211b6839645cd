from django_ticker import signals

for signal in (signals.ticker_started, signals.ticker_finished):
    signal.connect(lambda **details: None, weak=False)
