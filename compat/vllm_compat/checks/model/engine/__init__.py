"""Put a model into a real engine, and work out whose fault a crash is."""
