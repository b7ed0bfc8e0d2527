"""`autotune report`: one HTML file about the winners and their searches."""
