from .views import RunView
from .sweep_table import SweepTable
import time, json
class SweepView(RunView):
    def __init__(self, folder, scope, poller):
        super().__init__(folder, scope, poller)
        self.table = SweepTable(folder)
    def counts(self): return self.table.counts()
    def spans(self): return self.table.spans(time.time())
    def newsworthy(self, n): return self.table.last_to_end(n)
    def metrics(self, n): return [json.loads(l) for l in self.log(n)[0].splitlines() if l.startswith(b"{")]
