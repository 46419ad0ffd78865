package nft

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const (
	chainPrerouting = "prerouting" // from the sandbox
	chainRefuse     = "refuse"     // from the sandbox, and not allowed
	chainInput      = "input"
	chainForward    = "forward"
	chainOutput     = "output" // to the sandbox
	chainAnswer     = "answer" // to the sandbox, and not from an allowed destination

	refusedTotalName = "refused"
)

// chains returns the table's chains. Refuse and answer are entered by goto, so
// what falls off their end meets the policy of the chain that it came from.
func chains(table *nftables.Table) []*nftables.Chain {
	drop := nftables.ChainPolicyDrop
	base := func(name string, hook *nftables.ChainHook) *nftables.Chain {
		// This priority follows reassembly, so rules see whole datagrams.
		return &nftables.Chain{
			Table: table, Name: name, Type: nftables.ChainTypeFilter,
			Hooknum: hook, Priority: nftables.ChainPriorityMangle, Policy: &drop,
		}
	}
	return []*nftables.Chain{
		base(chainPrerouting, nftables.ChainHookPrerouting),
		base(chainInput, nftables.ChainHookInput),
		base(chainForward, nftables.ChainHookForward),
		base(chainOutput, nftables.ChainHookOutput),
		{Table: table, Name: chainRefuse},
		{Table: table, Name: chainAnswer},
	}
}

// A rule is a list of steps, which ends at the first that does not match.
type rule struct {
	chain string
	exprs []expr.Any
}

func newRule(chain string, steps ...step) rule { return rule{chain, slices.Concat(steps...)} }

func (r rule) in(table *nftables.Table) *nftables.Rule {
	return &nftables.Rule{Table: table, Chain: &nftables.Chain{Name: r.chain}, Exprs: r.exprs}
}

// commonRules end each chain. By themselves they refuse everything.
func commonRules(config Config) []rule {
	v4, v6 := ipv4(), ipv6()
	rules := []rule{
		// Silently drop resets, and ICMP other than pings. The sandbox's kernel sends them by
		// itself: they are not attempts to get out, and must not be answered.
		newRule(chainPrerouting, protocol(v4.icmp), icmpTypeIsNot(v4.echoRequest), drop()),
		newRule(chainPrerouting, protocol(v6.icmp), icmpTypeIsNot(v6.echoRequest), drop()),
		newRule(chainPrerouting, tcpFlags(flagRST, flagRST), drop()),
		newRule(chainPrerouting, goTo(chainRefuse)),

		// A refusal is recorded, then counted, then announced, then answered,
		// so that whoever learns of one step can rely on those before it.
		newRule(chainRefuse, countIn(refusedTotalName), notify()),
	}
	if config.LogSYNs {
		rules = append(rules,
			newRule(chainInput, isSYN(), notLoopback(expr.MetaKeyIIF), logSYN(), drop()),
			newRule(chainInput, isSYN(), accept()),
			newRule(chainAnswer, isLoopback(expr.MetaKeyOIF), isSYN(), accept()))
		if config.LogRefusedSYNs {
			rules = append(rules, newRule(chainRefuse, isSYN(), notLoopback(expr.MetaKeyIIF), atMost(refusedSYNRate, refusedSYNRate), logSYN(), drop()))
		}
	}
	return append(rules,
		newRule(chainRefuse, protocol(unix.IPPROTO_TCP), reject(unix.NFT_REJECT_TCP_RST, 0)),
		newRule(chainRefuse, reject(unix.NFT_REJECT_ICMPX_UNREACH, unix.NFT_REJECT_ICMPX_PORT_UNREACH)),

		// Only what prerouting diverted gets this far.
		newRule(chainInput, notLoopback(expr.MetaKeyIIF), accept()),

		newRule(chainOutput, goTo(chainAnswer)),

		// Let through the refusals themselves, and the gateway's resets of connections that are no
		// longer allowed.
		newRule(chainAnswer, notLoopback(expr.MetaKeyOIF), tcpFlags(flagRST, flagRST), accept()),
		newRule(chainAnswer, notLoopback(expr.MetaKeyOIF), protocol(v4.icmp), accept()),
		newRule(chainAnswer, notLoopback(expr.MetaKeyOIF), protocol(v6.icmp), accept()),
	)
}

// rules returns the rules of one family, which go ahead of the common ones.
func (f *family) rules(config Config) []rule {
	tx, rx := f.outbound(), f.inbound()
	var rules []rule
	for _, allowed := range f.allowed.matches(tx) {
		rules = append(rules,
			f.rule(chainPrerouting, tx.address, notIn(f.passed.tx), allowed, noRoomIn(f.passed), goTo(chainRefuse)),
			// Should the count fail, so does the rule: nothing passes uncounted.
			f.rule(chainPrerouting, allowed, f.divert(config.Port), tx.address, add(f.passed.tx), accept()))
	}
	rules = append(rules,
		f.rule(chainRefuse, protocolIsNot(f.icmp), tx.destination, add(f.refused)),

		// Only an address that has been sent to can answer, so the bound on
		// passed.tx holds for passed.rx.
		f.rule(chainOutput, rx.address, notIn(f.passed.tx), goTo(chainAnswer)))
	for _, allowed := range f.allowed.matches(rx) {
		rules = append(rules, f.rule(chainOutput, notLoopback(expr.MetaKeyOIF), allowed, rx.address, add(f.passed.rx), accept()))
	}
	if config.Hold > 0 {
		before, behind := f.holdRules(config)
		rules = slices.Concat(before, rules, behind)
	}
	if config.LogSYNs {
		// Such a SYN was checked and counted before it was logged. If it is no longer allowed, its answer is dropped.
		rules = slices.Insert(rules, 0, f.rule(chainPrerouting, isLoopback(expr.MetaKeyIIF), f.divert(config.Port), accept()))
	}
	return rules
}

// holdRules returns the rules that go before and behind a family's others.
//
// A connection waits from its SYN until its destination is allowed, it is
// reset, or its time is up. Only waiting connections are diverted; otherwise a
// revoked one would look like a held one, and go on reaching the gateway.
func (f *family) holdRules(config Config) (before, behind []rule) {
	tx, rx := f.outbound(), f.inbound()
	tcp, syn, rst := protocol(unix.IPPROTO_TCP), isSYN(), tcpFlags(flagRST, flagRST)
	var literal step
	if f.has(config.StandIns.Addr()) {
		literal = slices.Concat(tx.address, outside(config.StandIns))
	}
	for _, allowed := range f.allowed.matches(tx) {
		before = append(before, f.rule(chainPrerouting, tcp, tx.flow, in(f.waiting), allowed, tx.flow, remove(f.waiting)))
	}
	before = append(before,
		f.rule(chainOutput, rst, rx.flow, remove(f.waiting)),
		f.rule(chainOutput, notLoopback(expr.MetaKeyOIF), tcp, rx.flow, in(f.waiting),
			rx.address, add(f.held.rx), accept()))
	behind = []rule{
		f.rule(chainPrerouting, syn, literal, tx.address, notIn(f.held.tx), noRoomIn(f.held), goTo(chainRefuse)),
		f.rule(chainPrerouting, syn, literal, tx.hasPort, f.allowed.misses(tx), tx.flow, add(f.waiting)),
		f.rule(chainPrerouting, tcp, tx.flow, in(f.waiting), f.divert(config.Port),
			tx.address, add(f.held.tx), accept()),
	}
	return before, behind
}

func (f *family) rule(chain string, steps ...step) rule {
	return newRule(chain, append([]step{meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, f.nfproto)}, steps...)...)
}
