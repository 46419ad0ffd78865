package syn

import (
	"bytes"
	"net/netip"
	"testing"
)

func FuzzASYNThatIsSentAgainIsTheSame(f *testing.F) {
	header := []byte{0x80, 0, 0, 80, 1, 2, 3, 4, 0, 0, 0, 0, 6 << 4, flagSYN, 0xff, 0xff, 0, 0, 0, 0, 2, 4, 5, 0xb4}
	for _, addrs := range [][2]string{{"198.18.0.2:32768", "192.0.2.10:80"}, {"[::1]:32768", "[::1]:80"}} {
		want := segment{Ends{netip.MustParseAddrPort(addrs[0]), netip.MustParseAddrPort(addrs[1])}, header}
		if got, ok := parse(want.packet()); !ok || got.Ends != want.Ends || got.sequence() != 0x01020304 {
			f.Errorf("got %+v, want %+v", got, want)
		}
		if _, ok := parse(want.reset()); ok {
			f.Error("a reset was taken for a SYN")
		}
		f.Add(want.packet())
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		first, ok := parse(packet)
		if !ok {
			return
		}
		again, ok := parse(first.packet())
		if !ok || again.Ends != first.Ends || !bytes.Equal(again.packet(), first.packet()) {
			t.Errorf("%+v became %+v", first, again)
		}
		if !bytes.HasSuffix(first.unreachable(true), first.packet()) {
			t.Error("the ICMP message does not quote the SYN")
		}
	})
}
