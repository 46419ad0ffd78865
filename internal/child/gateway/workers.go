package gateway

import "sync/atomic"

// maxIdleWorkers is enough for a few connections, which take two each.
const maxIdleWorkers = 8

// A workerPool reuses goroutines, whose stacks would otherwise be grown and copied
// for each connection.
type workerPool struct {
	jobs chan func()
	idle atomic.Int32
}

// run starts job at once, on an idle goroutine or a new one.
func (p *workerPool) run(job func()) {
	select {
	case p.jobs <- job:
	default:
		go p.work(job)
	}
}

func (p *workerPool) work(job func()) {
	for job(); p.idle.Add(1) <= maxIdleWorkers; job() {
		job = <-p.jobs
		p.idle.Add(-1)
	}
	p.idle.Add(-1)
}
