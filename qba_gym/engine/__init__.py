"""The compiled simulator. Private, and independent of Gymnasium."""
