"""Panel data, in which an individual has several rows, such as a customer with one for each month.

Such rows must count as one, or a single customer would lift a name or a salary over the bar for being stored.
"""

from karush.toolkit.tables.encoding.panel.individuals import Panel

__all__ = ["Panel"]
