package engine

// A line holds QPs in order of arrival. Each brings its own place, so joining allocates nothing.
type line struct {
	first, last *place
	len         int
}

type place struct {
	qp            *QP
	ahead, behind *place
}

func (l *line) add(p *place, q *QP) {
	if p.qp, p.ahead = q, l.last; l.last == nil {
		l.first = p
	} else {
		l.last.behind = p
	}
	l.last = p
	l.len++
}

// remove takes out p, which must be in l.
func (l *line) remove(p *place) {
	if p.ahead == nil {
		l.first = p.behind
	} else {
		p.ahead.behind = p.behind
	}
	if p.behind == nil {
		l.last = p.ahead
	} else {
		p.behind.ahead = p.ahead
	}
	p.ahead, p.behind = nil, nil
	l.len--
}

// peek returns the first QP, if any.
func (l *line) peek() *QP {
	if l.first == nil {
		return nil
	}
	return l.first.qp
}

// next takes the first QP, if any.
func (l *line) next() *QP {
	q := l.peek()
	if q != nil {
		l.remove(l.first)
	}
	return q
}
