"""What test_agreement.py needs: OpenSM configurations, and the questions that each kind of client asks."""
