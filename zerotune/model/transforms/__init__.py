"""Every change to a loaded model's layers. `order.py` applies them."""
